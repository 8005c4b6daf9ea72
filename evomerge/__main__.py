from evomerge.cli.commands import main

main()
