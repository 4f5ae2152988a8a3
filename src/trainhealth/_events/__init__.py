"""TensorBoard's event-file format: encoding, appending and reading. Imports no torch."""
