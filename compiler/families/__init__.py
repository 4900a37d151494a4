"""Published models. A family is a spec and a table in definitions/; the code here knows none."""
