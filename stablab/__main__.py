from stablab.cli import main

main()
