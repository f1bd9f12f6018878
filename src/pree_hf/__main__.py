from pree_hf.cli import main

main()
