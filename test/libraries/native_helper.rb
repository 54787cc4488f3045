# frozen_string_literal: true

require "rbconfig"
require "tempfile"
require_relative "helper"

# For gems with native code. Each test has a forked process of its own, since it may crash or hang beyond Ruby's reach.
# Its body is the main program of that process's main thread.
class NativeTest < LibraryTest
  SETTINGS = {
    "threads" => nil,
    "light threads" => nil,
    "fibers" => {},
    "sliced fibers" => { time_slice: 0.001 },
    "offloading fibers" => { offload_threshold: 0.001 },
    "sliced offloading fibers" => { time_slice: 0.001, offload_threshold: 0.001 }
  }.freeze
  # Where others run while a C function waits without the GVL.
  OVERLAPPING = ["threads", "offloading fibers", "sliced offloading fibers"].freeze

  # Defines a test for each kind of strand, all with one body.
  def self.compare(name, kinds = SETTINGS.keys, main_thread: true, &)
    kinds.each do |kind|
      define_method(:"test_#{"#{name} in #{kind}".gsub(/\W+/, "_")}") do
        @thread_type = kind == "light threads" ? Thread::Light : Thread
        body = -> { with_settings(SETTINGS.fetch(kind)) { instance_exec(&) } }
        main_thread ? body.call : Thread.new(&body).join
      end
    end
  end

  def run
    before_fork
    Tempfile.create do |report|
      Tempfile.create do |log|
        pid = fork do
          [$stdout, $stderr].each { |stream| stream.reopen(log) }
          report.syswrite(Marshal.dump(super()))
          exit!(true)
        ensure
          exit!(false) # without the parent's at_exit handlers
        end
        trouble = await(pid)
        trouble ? failed("#{trouble}\n#{File.foreach(log.path).first(30).join}") : Marshal.load(File.binread(report.path)) # rubocop:disable Security/MarshalLoad
      end
    end
  end

  private

  # The place to start a server that all the tests share.
  def before_fork = nil

  def await(pid)
    waiter = Process.detach(pid)
    return "Still running after #{TIME_LIMIT} s" unless waiter.join(TIME_LIMIT)

    "Ended with #{waiter.value}" unless waiter.value.success?
  ensure
    Process.kill(:KILL, pid) if waiter.alive?
  end

  def failed(message)
    self.time = 0
    capture_exceptions { flunk message }
    Minitest::Result.from(self)
  end

  def with_settings(settings, &)
    if settings
      @scheduler = Fiber.set_scheduler(:builtin)
      settings.each { |name, value| scheduler.public_send(:"#{name}=", value) }
    end
    with_cleanup(&)
    scheduler&.close
  end

  # Runs the block in a strand, and calls `interrupt` with that strand's Thread from a thread that C cannot hold up.
  # Returns what happened in the strand, in order.
  def interrupted(interrupt)
    events = []
    victim = Thread::Queue.new
    interrupter = Thread.new { interrupt.call(victim.pop) }
    strand do
      victim << Thread.current
      yield
      events << :returned
    rescue StandardError => error
      events << error.class
    ensure
      events << :ensure
    end.join
    interrupter.join
    events
  end

  # Ruby code that takes a few time slices and never waits.
  def compute(steps = 100_000)
    steps -= 1 while steps.positive?
  end
end
