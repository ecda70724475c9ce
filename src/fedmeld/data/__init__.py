"""Reading tables, images and arrays into rows and labels."""
