"""`did study`: several runs that differ in a few keys, trained, evaluated and compared."""
