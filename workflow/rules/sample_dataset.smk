rule sample_dataset:
    """Draw a dataset's records with its seed."""
    input:
        upstream=get_planned("sample_dataset", "inputs"),
    output:
        get_manifest("sample_dataset"),
    log:
        get_log("sample_dataset"),
    retries: 0
    localrule: True
    conda:
        CONDA_ENV
    params:
        **get_command("sample_dataset"),
    shell:
        RUN
