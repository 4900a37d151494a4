"""How large a spec may be. docs/language.md states these."""

FILE_SIZE = 2**20  # in bytes, or in characters for text
TOKENS = 200_000  # names, numbers, symbols and line ends
NAME_LENGTH = 100
STRING_LENGTH = 1000
NUMBER_LENGTH = 100
LIST_LENGTH = 4096
INTEGER = 2**63 - 1
NESTING = 64  # of brackets in the text, and of groups and block calls once expanded
FORMULA_DEPTH = 100  # operations, one inside another
LAYERS = 20_000  # each counted by `Layer.copies`
EXPANSION_STEPS = (
    500_000  # statements, operands and parameters, counted each time they are expanded
)
INPUTS = 256
VARYING_AXES = 8
SIZE_TERMS = 64  # in the formula of a varying size
SIZE_DIVISIONS = 8  # one inside another in that formula; TVM's time is exponential in this
AXES = 8
ELEMENTS = 2**31 - 1  # in a tensor with its batch axis, and in all parameters together
STRIDE = 65_536  # of a convolution, whose transpose has a phase for each
SCRATCH_BYTES = 2_000_000_000  # of one kernel for one thread, which 32 bits must address
PATTERNS = 256  # in `update`, and in all parameter groups together
ERRORS = 20
SYNTAX_ERRORS = 5
