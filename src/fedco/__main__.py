from fedco.cli.main import main

main()
