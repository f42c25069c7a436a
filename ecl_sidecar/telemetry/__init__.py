"""A copy of the evidence as OpenTelemetry logs (OTEL-EVIDENCE-EXPORT-1)."""
