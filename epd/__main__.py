from epd.cli.main import main

main()
