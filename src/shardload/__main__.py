from shardload.cli import main

main()
