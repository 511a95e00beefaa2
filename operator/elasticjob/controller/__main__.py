from elasticjob.controller.main import main

main()
