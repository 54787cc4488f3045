# frozen_string_literal: true

# Usage: ENGINE=name ruby --yjit scale.rb COUNT
# Parks COUNT fibers. Prints how many it got, the KiB that each keeps resident,
# and the percentage of that which is still resident after they have ended.
require_relative "engine"

def resident
  GC.start
  File.read("/proc/self/status")[/VmRSS:\s*(\d+)/, 1].to_f
end

Engine.run do
  gate = Thread::Queue.new
  parked = 0
  before = resident
  begin
    Integer(ARGV.fetch(0)).times do
      Engine.spawn do
        parked += 1
        gate.pop
        parked -= 1
      end
    end
  rescue FiberError
    nil
  end
  sleep 0.1
  count = parked
  peak = resident
  gate.close
  sleep 0.1 until parked.zero?
  sleep 1
  puts [count, (peak - before) / count, (resident - before) * 100 / (peak - before)].join(" ")
  exit!(0)
end
