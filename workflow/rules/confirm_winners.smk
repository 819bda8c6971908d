rule confirm_winners:
    """Rerun the baseline and the best candidates in paired rounds, alone on the machine."""
    input:
        upstream=get_planned("confirm_winners", "inputs"),
    output:
        get_manifest("confirm_winners"),
    log:
        get_log("confirm_winners"),
    conda:
        CONDA_ENV
    threads: CORES
    resources:
        **get_resources("confirm_winners"),
    params:
        **get_command("confirm_winners", CORES),
    shell:
        RUN
