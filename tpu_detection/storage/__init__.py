"""Reading and writing files, on the local disk or in an object store."""
