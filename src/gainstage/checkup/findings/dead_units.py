"""Units of a rectifier that no sample turns on."""
