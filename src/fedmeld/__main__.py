from fedmeld.cli.main import main

main()
