# frozen_string_literal: true

# Usage: ruby datadog_app.rb [light | SETTINGS_AS_JSON]
# Three strands work and wait inside traces, under Datadog's profiler. With no settings they are threads, or light ones.

require "datadog"
require "datadog/profiling/preload"
require "json"

abort "The profiler is off: #{Datadog::Profiling.unsupported_reason}" unless Datadog::Profiling.enabled?
Datadog::Profiling.wait_until_running

thread_type = ARGV.delete("light") ? Thread::Light : Thread
settings = ARGV.first && JSON.parse(ARGV.first)
scheduler = settings && Fiber.set_scheduler(:builtin)
settings&.each { |name, value| scheduler.public_send(:"#{name}=", value) }
define_method(:strand) { |&block| scheduler ? Fiber.schedule(&block) : thread_type.new(&block) }

def first_worker = yield
def second_worker = yield
def third_worker = yield

def work
  steps = 100_000
  steps -= 1 while steps.positive?
  Array.new(10) { strand { Array.new(20) { Thread.current.inspect * 50 } } }.each(&:join)
  sleep 0.001
end

# Datadog drops a profile of less than a second.
deadline = Process.clock_gettime(Process::CLOCK_MONOTONIC) + 1.2
%w[first_worker second_worker third_worker].map do |name|
  strand do
    Datadog::Tracing.trace("request", type: "web", resource: "GET /#{name.delete_suffix("_worker")}") do
      send(name) { work while Process.clock_gettime(Process::CLOCK_MONOTONIC) < deadline }
      Datadog::Tracing.trace("query", resource: name) { sleep 0.001 }
    end
  end
end.each(&:join)
