"""The file formats. A reader turns a `Blob` into an `Archive`; a writer refuses first and writes later."""
