# frozen_string_literal: true

# Usage: ruby parallel.rb [-j JOBS] COMMAND [ARGUMENT...] ::: ITEM...
# Runs the command once for each item, with the item as its last argument, and prints the outputs in the items' order.
#
#   ruby parallel.rb -j 4 gzip -v ::: *.log

require "etc"
require "optparse"

class ParallelRunner
  def initialize(command, jobs)
    @command = command
    @jobs = jobs
    @started = Thread::Queue.new
  end

  # Returns the number of commands that failed.
  def run(items)
    Fiber.group do |group|
      # Starting waits at the limit, so it has a fiber of its own and printing need not wait for it.
      group.schedule { start(items) }
      items.count do
        output, failure = @started.pop&.value
        $stdout.write(output)
        warn failure if failure
        failure
      end
    end
  end

  private

  def start(items)
    Fiber.group(limit: @jobs) do |group|
      items.each { |item| @started << group.schedule { capture(item) } }
    end
  end

  # Returns the output, and what went wrong if anything did. An array keeps the shell out of it.
  def capture(item)
    output = IO.popen([*@command, item], "rb", in: File::NULL, err: %i[child out], &:read)
    status = Process.last_status # each scheduled fiber has its own
    [output, status&.success? ? nil : "#{item.inspect} failed: #{status}"]
  rescue SystemCallError => error
    ["", "#{item.inspect} failed: #{error.message}"]
  end
end

jobs = Etc.nprocessors
parser = OptionParser.new("Usage: parallel.rb [options] COMMAND [ARGUMENT...] ::: ITEM...")
parser.on("-j JOBS", Integer, "Commands at a time (#{jobs})") { |value| jobs = value }
begin
  parser.order!(ARGV)
rescue OptionParser::ParseError => error
  abort "#{error.message}\n#{parser}"
end
separator = ARGV.index(":::") || 0
abort parser.to_s unless separator.positive? && jobs.positive?

$stdout.sync = true
Fiber.set_scheduler(:builtin)
exit ParallelRunner.new(ARGV.take(separator), jobs).run(ARGV.drop(separator + 1)).zero?
