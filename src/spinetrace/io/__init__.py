"""Reading and writing of images, tables, projects and results."""
