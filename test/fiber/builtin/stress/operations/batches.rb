# frozen_string_literal: true

require "socket"

# Enough sockets become ready at once for their reads and replies to be batched.
class Stress
  outings converse: 5

  private

  def converse
    shielded do
      pairs = Array.new(6) { UNIXSocket.pair }
      repliers = pairs.map { |_, far| Fiber.schedule { at_waits { reply(far) } } }
      victim = toss && @random.rand(pairs.size)
      pairs.each_with_index.map { |(near, _), index| Fiber.schedule { ask(near, index == victim && repliers[index]) } }.each(&:join)
      repliers.each(&:join)
    end
  end

  def reply(socket)
    read = pick([-> { socket.gets }, -> { socket.readpartial(9000) }])
    while (text = read.call) do socket.write(text) end
  rescue EOFError, Errno::EPIPE, Errno::ECONNRESET
    nil
  ensure
    socket.close
  end

  # Only the last answer may be missing, and only if `replier` is given to be killed.
  def ask(socket, replier)
    4.times do |turn|
      text = "#{turn}#{"x" * @random.rand(3000)}\n"
      socket.write(text)
      killed = replier && turn == 3 && (toss || nap) && replier.kill
      answer = socket.read(text.size)
      check answer == text || (killed && answer.nil?), "an answer differs from its question"
    end
  rescue Errno::ECONNRESET
    check replier, "a connection was reset"
  ensure
    socket.close
  end
end
