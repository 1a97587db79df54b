from numbafp4.cli import main

main()
