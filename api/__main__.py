"""`python -m tfdebug`."""

from tfdebug.cli.main import main

main()
