"""The command line. A command imports a framework only when it runs."""
