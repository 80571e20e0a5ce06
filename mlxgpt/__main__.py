from mlxgpt.cli.main import main

main()
