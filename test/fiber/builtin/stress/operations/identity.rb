# frozen_string_literal: true

# A scheduled fiber's own Thread, from its fiber, from another and from another thread.
class Stress
  errands own_thread: 50
  outings raise_in_thread: 20, kill_thread: 20, wake_thread: 20

  private

  def own_thread
    thread = Thread.current
    thread.thread_variable_set(:owner, Fiber.current)
    nap
    check Thread.current.equal?(thread) && thread.thread_variable_get(:owner) == Fiber.current, "two fibers share one Thread"
    check Enumerator.new { |out| out << Thread.current }.next.equal?(thread), "an enumerator has another Thread"
  end

  def raise_in_thread = check(end_sleeper { _1.raise(Cancelled) } == [:raised, true], "Thread#raise missed its fiber")
  def kill_thread = check(end_sleeper(&:kill) == [nil, true], "Thread#kill missed its fiber")

  # As with a thread, a wake-up that comes before the sleep is lost.
  def wake_thread
    result = end_sleeper do |thread|
      sleep 0 until thread.stop?
      thread.wakeup
    end
    check result == [:woken, true], "Thread#wakeup missed its fiber"
  end

  # Returns the sleeper's value, and whether its ensure block ran.
  def end_sleeper
    shielded do
      news = Thread::Queue.new
      Fiber.schedule { shielded { sleeper(news) } }
      thread = news.pop
      check thread != Thread.main, "a fiber has no Thread of its own"
      elsewhere { yield thread }.pop
      [thread.value, !thread.alive? && news.closed?]
    end
  end

  def sleeper(news)
    news << Thread.current
    exposed { sleep }
    :woken
  rescue Cancelled
    :raised
  ensure
    news.close
  end
end
