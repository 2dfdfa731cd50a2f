from meshwright_service.cli import main

main()
