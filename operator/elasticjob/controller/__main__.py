"""`python -m elasticjob.controller`, which is the image's entry point."""

from elasticjob.controller.main import main

main()
