from qaplat.cli import main

main(prog_name="qaplat")
