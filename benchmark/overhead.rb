# frozen_string_literal: true

# Usage: ruby overhead.rb WORKLOAD COUNT
# Work with no scheduler, whose instructions callgrind counts.
count = Integer(ARGV.fetch(1))
case ARGV.fetch(0)
when "io"
  reader, writer = IO.pipe
  count.times { writer.write("line\n") && reader.gets }
when "buffered_io"
  File.open(File::NULL, "w") { |file| count.times { file.write("line\n") } }
when "queue"
  queue = Thread::Queue.new
  count.times { queue.push(1).pop }
when "mutex"
  mutex = Thread::Mutex.new
  count.times { mutex.synchronize { nil } }
when "fiber_switch"
  fiber = Fiber.new { loop { Fiber.yield } }
  count.times { fiber.resume }
when "fiber_start"
  count.times { Fiber.new { nil }.resume }
end
