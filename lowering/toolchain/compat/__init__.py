"""Every patch and private name of ExecuTorch. `probes` lists what each patch relies on."""
