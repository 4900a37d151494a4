/* What a program under firmware.py may ask of the host. Unlike stdio, it takes next to no memory. */
#include <stddef.h>

/* Fills `bytes` from the run's input. Gives 0 if there was not that much left. */
int probe_read(void *bytes, size_t size);

/* Appends to the run's output. */
void probe_write(const void *bytes, size_t size);

/* The instructions between these two calls become one of the run's counts. */
void probe_start(void);
void probe_stop(void);

/* Ends the run with a status, unless that is 0. */
void probe_require(int status);
