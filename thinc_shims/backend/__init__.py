"""The contract between the shim and a framework, and the code that backends share."""
