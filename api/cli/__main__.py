from fxmend.cli import main

main()
