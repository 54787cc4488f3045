# frozen_string_literal: true

require "minitest/autorun"
require "stringio"
require "timeout"

# Overlap is shown by rendezvous: one fiber waits for what only a later one does, so a blocked thread fails the test.
class LibraryTest < Minitest::Test
  TIME_LIMIT = 20
  SHORT = 0.1 # for timeouts on what never comes

  # Defines a test whose body is a scheduled fiber, on a new thread with its own scheduler.
  def self.test(name, &)
    define_method(:"test_#{name.gsub(/\W+/, "_")}") { on_scheduler { instance_exec(&) } }
  end

  # Defines three tests with one body, in which #strand starts a thread, a light thread or a scheduled fiber.
  def self.compare(name, &)
    define_method(:"test_#{name.gsub(/\W+/, "_")}_in_threads") { on_threads { instance_exec(&) } }
    define_method(:"test_#{name.gsub(/\W+/, "_")}_in_light_threads") { on_threads(Thread::Light) { instance_exec(&) } }
    test("#{name} in fibers", &)
  end

  private

  attr_reader :scheduler

  def on_threads(type = Thread, &)
    @thread_type = type
    thread = type.new do
      Thread.current.report_on_exception = false
      with_cleanup(&)
    end
    flunk "Still running after #{TIME_LIMIT} s, at #{thread.backtrace&.join("\n")}" unless thread.join(TIME_LIMIT)
  ensure
    thread.kill
  end

  def on_scheduler(&)
    thread = Thread.new do
      Thread.current.report_on_exception = false
      @scheduler = Fiber.set_scheduler(:builtin)
      Fiber.schedule { with_cleanup(&) }.join
      scheduler.close
    end
    flunk "Still running after #{TIME_LIMIT} s. #{StringIO.new.tap { |io| scheduler.dump(io) }.string}" unless thread.join(TIME_LIMIT)
  ensure
    thread.kill
  end

  def with_cleanup
    @cleanups = []
    yield
  ensure
    @cleanups.reverse_each(&:call)
  end

  # Returns the resource, and sends it the message when the test ends.
  def release(resource, message = :close)
    @cleanups << resource.method(message)
    resource
  end

  def fibers(count) = Array.new(count) { |index| Fiber.schedule { yield index } }
  def strand(&) = scheduler ? Fiber.schedule(&) : @thread_type.new(&)
  def strands(count) = Array.new(count) { |index| strand { yield index } }

  # Returns a lambda that waits until it has been called `count` times.
  def meeting(count)
    arrived, everyone = Array.new(2) { Thread::Queue.new }
    -> { (arrived << true).size == count ? everyone.close : everyone.pop }
  end

  def wait_until
    sleep 0.01 until yield
  end

  def assert_waiting(expected, fibers)
    activities = scheduler.waits.select { |wait| fibers.include?(wait[:fiber]) }.map { |wait| wait[:waiting_for] }
    assert_equal expected, activities.tally
  end
end
