from gpusched._cli.main import main

main()
