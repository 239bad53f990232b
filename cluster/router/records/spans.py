"""A router's OpenTelemetry spans. They go where the engines send theirs, so tracing has no setting of its own."""

import asyncio
from typing import Any

from msgspec import to_builtins
from starlette.datastructures import MutableHeaders

from cluster.index.mirror import Mirror
from cluster.index.schema import RequestRecord
from cluster.protocol.pod_info import TraceExport


class Spans:
    def __init__(self, mirror: Mirror) -> None:
        self.problem: str | None = None
        self._mirror = mirror
        self._export: TraceExport | None = None
        self._provider: Any = None

    @property
    def is_current(self) -> bool:
        return self._wanted() in (None, self._export)

    async def run(self) -> None:
        new_infos = self._mirror.watch_infos()
        while True:
            new_infos.clear()
            if (export := self._wanted()) and export != self._export:
                await self._connect(export)
            await new_infos.wait()

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown()

    def begin(self, name: str, headers: MutableHeaders) -> Any:
        """Returns a span or nothing. The headers then name that span as the parent, for the engine."""
        if self._provider is None:
            return None
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        propagator = TraceContextTextMapPropagator()
        caller = propagator.extract(headers)
        span = self._provider.get_tracer("warmpod").start_span(name, caller, trace.SpanKind.SERVER)
        propagator.inject(headers, trace.set_span_in_context(span))
        return span

    def end(self, span: Any, record: RequestRecord) -> None:
        """It gives the record the trace's id."""
        from opentelemetry import trace

        fields = {name: value for name, value in to_builtins(record).items() if value is not None}
        del fields["at"]
        for name in ("computed", "habits"):  # an attribute cannot be a mapping
            fields |= {f"{name}.{cause}": tokens for cause, tokens in fields.pop(name, {}).items()}
        span.set_attributes({f"warmpod.{name}": value for name, value in fields.items()})
        span.set_attribute("http.response.status_code", record.status)
        if record.error:
            span.set_status(trace.StatusCode.ERROR, record.error)
        span.end()
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def _wanted(self) -> TraceExport | None:
        exports = {pod.info.traces for pod in self._mirror.pods.values() if pod.info.traces}
        return self._export if self._export in exports else next(iter(exports), None)

    async def _connect(self, export: TraceExport) -> None:
        try:
            provider = await asyncio.to_thread(_new_provider, export)
        except (ImportError, ValueError) as error:
            self.problem = f"A router cannot send its spans to {export.endpoint}: {error}."
        else:
            await asyncio.to_thread(self.close)
            self._provider = provider
            self.problem = None
        self._export = export


def _new_provider(export: TraceExport) -> Any:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    exporter: SpanExporter
    if export.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        exporter = over_grpc.OTLPSpanExporter(export.endpoint, insecure=True)  # as vLLM's does
    else:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        exporter = over_http.OTLPSpanExporter(export.endpoint)
    provider = TracerProvider(resource=Resource.create({"service.name": "warmpod-router"}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
