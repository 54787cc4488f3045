# frozen_string_literal: true

require_relative "helper"

# Most tests of light threads are a block or a program that must give one result with Thread and with Thread::Light.
class LightThreadTest < BuiltinSchedulerTest
  # The hidden thread would otherwise stay for the other tests of this process.
  def teardown
    Thread::Light.scheduler.thread.kill.join if defined?(@ios)
    super
  end

  private

  # Yields the class: to a thread, to a scheduled fiber and to a light thread.
  def assert_like_a_thread(expected, &body)
    assert_equal [expected], [in_thread { body.call(Thread) }], "with Thread"
    assert_equal [expected], [in_thread { body.call(Thread::Light) }], "from a thread"
    assert_equal [expected], [scheduled { body.call(Thread::Light) }], "from a scheduled fiber"
    assert_equal [expected], [in_thread { Thread::Light.new { body.call(Thread::Light) }.value }], "from a light thread"
  end

  # In `code`, T is the class.
  def assert_program_like_a_thread(code, stdout, stderr = [], **)
    %w[Thread Thread::Light].each { |name| assert_process("T = #{name}; #{code}", stdout, stderr, message: "with #{name}", **) }
  end

  def asleep(thread) = thread.tap { Thread.pass until thread.stop? }

  def quiet(klass)
    klass.new do
      Thread.current.report_on_exception = false
      yield
    end
  end
end
