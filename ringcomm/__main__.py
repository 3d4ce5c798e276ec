from ringcomm.cli import main

main(prog_name="ringcomm")
