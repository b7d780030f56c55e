from grpo_debug.cli import main

main()
