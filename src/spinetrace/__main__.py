from spinetrace.cli import main

main()
