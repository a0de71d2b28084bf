from sampler.cli import main

main(prog_name="admission-sampler")
