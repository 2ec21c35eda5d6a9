"""At the sizes that people work at. These count reads, calls and bytes, and never seconds."""
