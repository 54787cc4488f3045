# frozen_string_literal: true

# Light threads, on the same queue and locks as the fibers. They are outings, and their hidden
# thread ends with each batch, so that the first part of each calm can be without a second thread.
class Stress
  outings join_light: 20, fail_light: 10, end_light: 20, light_in_light: 10, light_shares: 20
  outings light_group: 5 if Fiber.respond_to?(:group)

  audit do
    scheduler = Thread::Light.scheduler
    check scheduler.stats.values_at(:live_fibers, :ready_fibers, :timers, :watches).all?(&:zero?), "left over in light threads: #{scheduler.stats}"
    scheduler.thread.kill.join
  end

  private

  def in_light(&block) = shielded { Thread::Light.new { exposed { block.call } }.value }

  def join_light = check(in_light { (toss || nap) && :value } == :value, "a light thread's value was lost")
  def light_shares = in_light { pick([-> { push(moment) }, -> { pop(moment) }, -> { lock }, -> { signal }]).call }
  def light_group = in_light { toss ? fan_out : race }

  def light_in_light
    values = in_light { Array.new(3) { |index| Thread::Light.new { (toss || nap) && index } }.map(&:value) }
    check values == [0, 1, 2], "light threads mixed up their values"
  end

  def fail_light
    in_light do
      Thread.current.report_on_exception = false
      raise Planned
    end
    check false, "a light thread's error was lost"
  rescue Planned
    nil
  end

  # The interrupt comes before the thread has run, as it starts, or in its sleep.
  def end_light
    shielded do
      news = Thread::Queue.new
      thread = Thread::Light.new { sleeper(news) }
      news.pop if toss
      killed = toss
      elsewhere { killed ? thread.kill : thread.raise(Cancelled) }.pop
      check thread.value == (:raised unless killed) && news.closed?, "an interrupt missed its light thread"
    end
  end
end
