from omnistage.cluster.cli import main

main()
