# frozen_string_literal: true

# What a test needs to run the same code in threads and in scheduled fibers.
# The programs that tests start load it too.
module Strands
  # A thread or a scheduled fiber. Its value is its result or the class of its error.
  class Strand
    def initialize(&block)
      @outcome = Thread::Queue.new
      if Fiber.scheduler
        @runner = Fiber.schedule { run(block) }
      else
        @runner = Thread.new { run(block) }
        Thread.pass until @runner.stop?
      end
    end

    def value
      @value = @outcome.pop unless defined?(@value)
      @value
    end

    def done? = @outcome.closed?
    def kill = @runner.kill
    def cancel(error = RuntimeError) = @runner.raise(error)

    private

    def run(block)
      @outcome << block.call
    rescue StandardError => error
      @outcome << error.class
    ensure
      @outcome.close
    end
  end

  private

  def start(&) = Strand.new(&)
  def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

  def outcome
    yield
  rescue StandardError => error
    error.class
  end

  def fill(writer)
    total = 0
    while (written = writer.write_nonblock("." * 4096, exception: false)) != :wait_writable
      total += written
    end
    total
  end

  # Whether the process stays nearly idle while the caller sleeps. Work that is
  # still settling may spoil the first tries.
  def idle?
    5.times.any? do
      before = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
      sleep 0.2
      Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) - before < 0.01
    end
  end

  def native_threads = Dir.children("/proc/self/task").size

  def open_descriptors = (0..255).select { |fd| File.exist?("/dev/fd/#{fd}") }
end
