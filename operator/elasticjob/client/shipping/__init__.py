"""Gets a folder and its requirements into every pod of a job, with no image to build and no storage to set up."""
