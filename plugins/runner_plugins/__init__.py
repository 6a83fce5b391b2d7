"""One module or folder for each behaviour. Each is found by its entry point, as a third party's would be."""
