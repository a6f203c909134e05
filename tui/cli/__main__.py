from llmobs_tui.tui.cli.main import main

main()
