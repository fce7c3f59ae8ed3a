from fxmend.diagnostics.logs import explain_log

(found,) = explain_log("Backend QnnBackend is not registered.")
assert (found.id, found.kind, found.harmless) == ("backend-not-registered", "device", False)
