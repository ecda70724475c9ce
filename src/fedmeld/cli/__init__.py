"""The `fedmeld` command. Each module imports the library only when its command runs, so help is quick."""
