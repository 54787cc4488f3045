# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit scale.rb COUNT
# Parks COUNT fibers. Prints how many it got, the KiB that each holds, how many of those are
# page tables, and the percentage that is still held after they have ended.
require_relative "engine"

# Resident pages, and page tables, in KiB.
def memory
  GC.start
  status = File.read("/proc/self/status")
  %w[VmRSS VmPTE].map { |field| status[/#{field}:\s*(\d+)/, 1].to_f }
end

Engine.run do
  gate = Thread::Queue.new
  parked = 0
  before = memory
  begin
    Integer(ARGV.fetch(0)).times do
      Engine.spawn do
        parked += 1
        gate.pop
        parked -= 1
      end
    end
  rescue FiberError, ThreadError
    nil
  end
  count = nil
  (count = parked) && sleep(0.1) until count == parked # a light thread starts after its creator has gone on
  peak = memory
  gate.close
  sleep 0.1 until parked.zero?
  sleep 1
  growth = peak.sum - before.sum
  puts [count, growth / count, (peak.last - before.last) / count, (memory.sum - before.sum) * 100 / growth].join(" ")
  exit!(0)
end
