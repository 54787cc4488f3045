# frozen_string_literal: true

# Usage: ruby debuggee.rb threads | fibers
# Stops in the debugger in one of three strands, while the others run the same lines.
require "debug"

def work(name, turn)
  Thread.current.name = name
  turn.pop
  binding.break if name == "second" # rubocop:disable Lint/Debugger
  sleep 0.05
  result = name.upcase
  "#{result}!"
end

Fiber.set_scheduler(:builtin) if ARGV.fetch(0) == "fibers"
turn = Thread::Queue.new
strands = %w[first second third].map { |name| Fiber.scheduler ? Fiber.schedule { work(name, turn) } : Thread.new { work(name, turn) } }
sleep 0.01 until turn.num_waiting == 3
turn.close
puts "results: #{strands.map(&:value).join(" ")}"
